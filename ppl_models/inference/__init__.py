"""The engines. They know `protocol.Problem`, and no family."""
