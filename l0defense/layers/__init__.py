"""The defences as ``nn.Module`` layers. An import here also exports a class from ``l0defense`` and registers it."""

from l0defense.layers.base import Defence as Defence
from l0defense.layers.baselines import JPEG as JPEG
from l0defense.layers.baselines import BitDepth as BitDepth
from l0defense.layers.cad import CAD as CAD
from l0defense.layers.convex import DantzigSelector as DantzigSelector
from l0defense.layers.convex import JointBasisPursuit as JointBasisPursuit
from l0defense.layers.impulse import ImpulseRepair as ImpulseRepair
from l0defense.layers.median import Median as Median
from l0defense.layers.patchwise import PatchwiseIHT as PatchwiseIHT
from l0defense.layers.pursuit import BasisPursuit as BasisPursuit
from l0defense.layers.pursuit import CoSaMP as CoSaMP
from l0defense.layers.quantize import Quantize as Quantize
from l0defense.layers.sparse import IHT as IHT
from l0defense.layers.sparse import Compress as Compress
from l0defense.layers.sparse import Repair as Repair
