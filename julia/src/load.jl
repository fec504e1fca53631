const PLAIN_VALUES = ("none", "bool", "int", "float", "complex", "str", "bytes")
const NAMED_TUPLES =
    ("dict", "ordered_dict", "module", "optimizer", "scheduler", "scaler", "stateful")
# Without the first, nothing can be rebuilt; the others belong to a file, not to its values.
const ONLY_EXACT = (".object", ".tensors", ".metadata", ".ranks")
# Julia compiles code for each kind of named tuple, in a time that grows faster than its length.
const LONGEST_NAMED_TUPLE = 1000

struct Loader
    file::String
    reader::Handle
    exact::Bool
    loaded::Dict{UInt64,Any}
end

"""
    load(file, path = ""; exact = false, verify = true, base = nothing)

The tree in `file`, or the part of it at `path`. An array has the file's dimensions in reverse.
`file` may be the directory of a sharded checkpoint. `base` is an incremental file's base, or its
folder, if it is not beside the file.

With `exact = true`, groups and arrays come as [`Group`](@ref) and [`Dataset`](@ref), so that
[`save`](@ref) can write back all that Python wrote: devices, classes, what rebuilding needs.
"""
function load(
    file::AbstractString,
    path::AbstractString = "";
    exact = false,
    verify = true,
    base = nothing,
)
    with_reader(file, verify, base) do reader
        decode(Loader(file, reader, exact, Dict()), String(path))
    end
end

"""
    load!(array, file, path; verify = true, base = nothing)

Fill `array` from the dataset at `path`, which must have its element type and size. Damaged
data leaves it as it was; that takes a temporary copy, which `verify = false` spares.
"""
function load!(
    array::Array,
    file::AbstractString,
    path::AbstractString;
    verify = true,
    base = nothing,
)
    with_reader(file, verify, base) do reader
        node = info(reader, String(path))
        dims = Tuple(reverse(node.shape))
        if node.dtype != get(DTYPES, eltype(array), "") || dims != size(array)
            found = node.dtype === nothing ? "a group" : "$(node.dtype) of size $dims"
            wanted = "$(eltype(array)) of size $(size(array))"
            throw(Error(:mismatch, "$file: $path is $found, not $wanted; pass an array that fits"))
        end
        verify || return read_into!(array, reader, path, node)
        copyto!(array, read_into!(similar(array), reader, path, node))
    end
end

"""
    load_box(file, path, ranges...; verify = true, base = nothing)

The same as `load(file, path)[ranges...]`, with a range such as `3:4` for each dimension. Only the
shards and the blocks that the box spans are read.
"""
function load_box(
    file::AbstractString,
    path::AbstractString,
    ranges::AbstractUnitRange{<:Integer}...;
    verify = true,
    base = nothing,
)
    with_reader(file, verify, base) do reader
        node = info(reader, String(path))
        dims = Tuple(reverse(node.shape))
        if !haskey(ELEMENTS, node.dtype) || length(ranges) != length(dims) ||
           !all(issubset.(ranges, Base.OneTo.(dims)))
            found = node.dtype === nothing ? "a group" : "$(node.dtype) of size $dims"
            remedy = "give a range inside each dimension of an array that Julia has a type for"
            throw(Error(:mismatch, "$file: $path is $found, without a box $ranges; $remedy"))
        end
        array = Array{ELEMENTS[node.dtype]}(undef, length.(ranges)...)
        start = Int64[isempty(each) ? 0 : first(each) - 1 for each in reverse(ranges)]
        @checked read_box(
            reader::Handle,
            path::Cstring,
            node.dtype::Cstring,
            length(dims)::Csize_t,
            start::Ptr{Int64},
            Int64[reverse(size(array))...]::Ptr{Int64},
            array::Ptr{Cvoid},
            sizeof(array)::UInt64,
        )
        return array
    end
end

"Check all of the file's data. The [`Error`](@ref) names what is damaged."
verify(file::AbstractString; base = nothing) =
    with_reader(reader -> @checked(verify(reader::Handle)), file, true, base)

function read_into!(array::Array, reader, path, node)
    @checked read(
        reader::Handle,
        path::Cstring,
        node.dtype::Cstring,
        array::Ptr{Cvoid},
        sizeof(array)::UInt64,
    )
    return array
end

function decode(loader::Loader, path::String)
    node = info(loader.reader, path)
    haskey(loader.loaded, node.id) && return loader.loaded[node.id]
    return loader.loaded[node.id] =
        node.dtype === nothing ? decode_group(loader, path, node) :
        decode_dataset(loader, path, node)
end

# Labels, and the reserved names that paths go through, have no key that Julia's own types could use.
needs_a_group(name) = startswith(name, "@=") || name in (".position", ".value")

function decode_group(loader, path, node)
    group = Group(node.attributes)
    for name in node.children
        if loader.exact || !(name in ONLY_EXACT)
            group[key_of(name)] = decode(loader, below(path, name))
        end
    end
    loader.exact && return group
    node.type == "value" && return get(group, Name(".value"), group)
    any(needs_a_group, node.children) && return group
    items = Pair{Any,Any}[item for item in group if !(item.first isa Name)]
    node.type == "list" && return Any[value for (_, value) in items]
    node.type in ("tuple", "size") && return Tuple(Any[value for (_, value) in items])
    node.type in NAMED_TUPLES || return group
    hint = attribute(node, "julia")
    hint == "Dict" && return Dict(key => value for (key, value) in items)
    all(item -> is_field(item.first), items) || return group
    hint == "Dict{Symbol}" && return Dict(Symbol(key) => value for (key, value) in items)
    length(items) > LONGEST_NAMED_TUPLE && return group
    return (; (Symbol(key) => value for (key, value) in items)...)
end

text_of(bytes) = String(bytes[1:something(findlast(!iszero, bytes), 0)])

function decode_dataset(loader, path, node)
    is_text = node.dtype == "string"
    bits = is_text ? 8 : 8 * node.item_size
    element = ELEMENTS[haskey(ELEMENTS, node.dtype) ? node.dtype : "uint$bits"]
    dims = reverse(is_text ? [node.shape; node.item_size] : node.shape)
    data = read_into!(Array{element}(undef, dims...), loader.reader, path, node)
    node.type in PLAIN_VALUES && return plain_value(loader, path, node, data)
    if !loader.exact && node.type in ("list", "tuple", "size") && length(node.shape) == 1
        items = Vector{Any}(is_text ? map(text_of, eachcol(data)) : data)
        return node.type == "list" ? items : Tuple(items)
    end
    if !loader.exact && haskey(ELEMENTS, node.dtype)
        node.type in ("tensor", "ndarray") && return data
        node.type == "numpy_scalar" && ndims(data) == 0 && return data[]
    end
    return Dataset(data, node.dtype, node.attributes)
end

function plain_value(loader, path, node, data)
    node.type == "none" && return nothing
    if data isa Vector{UInt8}
        text = node.dtype == "string" ? text_of(data) : String(data)
        node.type == "bytes" && return codeunits(text)
        is_symbol = attribute(node, "julia") == "Symbol" && is_field(text)
        node.type == "str" && return is_symbol ? Symbol(text) : text
        number = node.type == "int" ? tryparse(BigInt, text) : nothing
        number === nothing || return number
    elseif ndims(data) == 0 && get(SCALAR_TYPES, eltype(data), "") == node.type
        return data[]
    end
    problem = "$(loader.file): $path is not a valid $(node.type)"
    throw(Error(:format, "$problem; report this as a bug in the program that wrote the file"))
end
