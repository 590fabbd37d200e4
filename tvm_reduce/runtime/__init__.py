"""Finding, building and loading libraries from the user's process, without the compiler."""
