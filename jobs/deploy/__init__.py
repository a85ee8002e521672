"""Takes a job elsewhere: `submit`, `render` and `serve`."""
