"""Instruments for the Othello world model: games, training, board probes, edits and saliency."""
