"""The commands that run a job elsewhere: `submit`, `render` and `serve`."""
