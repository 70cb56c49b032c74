"""One file for each built-in method. They lie here, since a module `objectives.dpo` would hide that function."""
