"""OTLP's transports, encodings and files."""
