"""Data that is streamed from the host, or sharded over devices and processes."""
