"""Operations: side effects that happen once."""
