"""Operations on packed weights and their neighbours: per operation one primitive, with XLA and native code."""
