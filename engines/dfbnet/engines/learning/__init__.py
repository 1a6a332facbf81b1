"""What servers and a learner share: the sample folder, and the two messages in it.

They talk only through those files, so either may die, or run on another machine.
"""
