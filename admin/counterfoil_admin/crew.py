"""What this process knows of the other workers of its server. Without --workers, there are none."""

from counterfoil_admin.link import Link

parent: Link | None = None
others_starting = False
