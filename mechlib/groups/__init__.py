"""Instruments for Transformers that multiply the elements of a finite group."""
