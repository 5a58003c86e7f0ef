"""Decoding, cropping and augmenting single images."""
