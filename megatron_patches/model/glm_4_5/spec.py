"""The shared layers are this family's: the flags in family.yaml say the rest."""

from megatron_patches.model.spec import FamilySpecs

SPECS = FamilySpecs
