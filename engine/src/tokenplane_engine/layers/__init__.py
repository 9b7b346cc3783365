"""The building blocks of model families and drafters. Each declares its tensors and its cache, and has a `forward`."""
