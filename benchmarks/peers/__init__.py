"""The peers: how each is installed, and the script that serves a folder of predictors under it."""
