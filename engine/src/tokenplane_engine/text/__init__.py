"""Turns prompts and chats into tokens, and tokens back into text."""
