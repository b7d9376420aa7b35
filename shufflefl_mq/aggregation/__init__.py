"""What a report's vector means: one module for each pair of an encoder and a decoder."""
