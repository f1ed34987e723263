"""Packs replicas of unlike services on the cheapest cards.

Start at `packer.pack`. `slots` lists the parts into which a card can be divided, `covers` the sets
of replicas that can serve a service, and `integer_program` chooses among both.
"""
