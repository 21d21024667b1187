"""Operations: who may attempt one, what ends it, and how it is undone."""
