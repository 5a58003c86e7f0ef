"""The host side of training: data sets as indexes, the sample order, decoding and augmentation."""
