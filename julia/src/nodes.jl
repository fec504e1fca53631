# Stand-ins for the nodes that Julia has no type for. They keep all that the file says of a node.

const ELEMENTS = Dict{String,DataType}(
    "bool" => Bool,
    "int8" => Int8,
    "int16" => Int16,
    "int32" => Int32,
    "int64" => Int64,
    "uint8" => UInt8,
    "uint16" => UInt16,
    "uint32" => UInt32,
    "uint64" => UInt64,
    "float16" => Float16,
    "float32" => Float32,
    "float64" => Float64,
    "complex32" => ComplexF16,
    "complex64" => ComplexF32,
    "complex128" => ComplexF64,
)
const DTYPES = Dict(element => dtype for (dtype, element) in ELEMENTS)

"""
An array with its `dtype` and its attributes. A dtype that Julia lacks, such as "bfloat16", is held
as the unsigned integers of its bits; a string as bytes, along an extra first dimension.
"""
mutable struct Dataset{T,N} <: AbstractArray{T,N}
    const data::Array{T,N}
    const dtype::String
    const attributes::Attributes
end

Base.size(dataset::Dataset) = size(dataset.data)
Base.IndexStyle(::Type{<:Dataset}) = IndexLinear()
Base.getindex(dataset::Dataset, i::Int) = dataset.data[i]
Base.setindex!(dataset::Dataset, value, i::Int) = dataset.data[i] = value

"""
An ordered dict with its attributes. `group.name` and `group[:name]` are short for `group["name"]`.
"""
mutable struct Group <: AbstractDict{Any,Any}
    const order::Vector{Any}
    const values::Dict{Any,Any}
    const attributes::Attributes
end

Group(attributes::Attributes) = Group([], Dict{Any,Any}(), attributes)

as_key(key) = key isa Symbol ? String(key) : key

Base.length(group::Group) = length(getfield(group, :order))
Base.get(group::Group, key, default) = get(getfield(group, :values), as_key(key), default)
Base.getproperty(group::Group, name::Symbol) = group[name]
Base.setproperty!(group::Group, name::Symbol, value) = group[name] = value
Base.propertynames(group::Group) = [Symbol(key) for key in keys(group) if is_field(key)]

function Base.iterate(group::Group, i = 1)
    i > length(group) && return nothing
    key = getfield(group, :order)[i]
    return Pair{Any,Any}(key, group[key]), i + 1
end

function Base.setindex!(group::Group, value, key)
    haskey(group, key) || push!(getfield(group, :order), as_key(key))
    getfield(group, :values)[as_key(key)] = value
    return group
end

function Base.delete!(group::Group, key)
    filter!(!isequal(as_key(key)), getfield(group, :order))
    delete!(getfield(group, :values), as_key(key))
    return group
end

is_field(key) = key isa String && !('\0' in key)

"The value of a node's attribute, such as a tensor's \"device\", or `default`."
attribute(node::Union{Dataset,Group,Info}, name::AbstractString, default = nothing) =
    get(Dict(getfield(node, :attributes)), name, default)
