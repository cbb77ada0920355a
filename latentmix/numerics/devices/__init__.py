"""Operations that a GPU must do in a way of its own, to be fast or to repeat its results."""
