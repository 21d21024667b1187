"""Carrying the current run to wherever its code goes: threads, greenlets, child processes and streamed responses."""
