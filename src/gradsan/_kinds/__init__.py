"""Each kind of fault has a module here, with its facts, their wording and the choice of repair, and a page."""
