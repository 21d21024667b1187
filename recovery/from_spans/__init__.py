"""Operations and dead letters that are known only from spans."""
