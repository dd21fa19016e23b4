"""Instruments for n-gram memories: corpora, exact counts, tables, and training with replay."""
