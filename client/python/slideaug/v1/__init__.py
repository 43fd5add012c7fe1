"""The protocol's messages, generated from proto/slideaug/v1."""
