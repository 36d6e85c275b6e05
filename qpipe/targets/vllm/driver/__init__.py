"""The program that runs in vLLM's own environment. qpipe is not installed there, so its imports are relative."""
