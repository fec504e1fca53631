"""
Saves and loads portackpt checkpoints: nested named tuples, tuples, dicts and arrays, by path.
See [`save`](@ref), [`load`](@ref), [`load!`](@ref), [`load_box`](@ref) and [`verify`](@ref).
"""
module Portackpt

import Libdl

include("library.jl")
include("names.jl")
include("nodes.jl")
include("load.jl")
include("save.jl")

end
