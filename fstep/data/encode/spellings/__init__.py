"""Rows as other trainers, APIs and tables spell them, rewritten in the one spelling that the encoder reads.

Nothing here runs for conventions 1, so a rule that changes what a row trains belongs here.
"""
