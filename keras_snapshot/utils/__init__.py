"""Helpers that several parts need: checking arguments, reading data, copying and saving models."""
