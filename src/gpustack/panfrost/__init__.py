"""The C glue that lets Linux's panfrost driver replace grt's own, behind the same ioctls.

None of panfrost's own source is here: `sources` reads it from a user's Linux tree.
"""
