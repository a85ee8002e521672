"""Whisper inference in plain torch. Nothing here needs Ray, Arrow or an audio decoder."""
