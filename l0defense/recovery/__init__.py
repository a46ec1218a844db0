"""The recovery algorithms, as functions on tensors."""
