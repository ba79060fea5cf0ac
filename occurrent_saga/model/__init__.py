"""The values that everything else is made of. Imports nothing else of ours."""
