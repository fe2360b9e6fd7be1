"""The screens: full-screen, line mode and batch."""
