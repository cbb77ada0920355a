"""Where compiled programs are kept: in this process, and on disk for later ones."""
