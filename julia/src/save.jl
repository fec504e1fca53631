const SCALAR_TYPES =
    Dict(Bool => "bool", Int64 => "int", Float64 => "float", ComplexF64 => "complex")
const SHORTEST_PACKED = 16

struct Saver
    file::String
    writer::Handle
    paths::IdDict{Any,String}  # of the mutable objects that are stored already
    of_ranks::Dict{Tuple{String,DataType,Any},String}  # of the plain values in the ranks' trees
    has_new_metadata::Bool
end

"""
    save(file, tree; metadata = nothing, fsync = true, compress = false)

Save nested named tuples, tuples, dicts, vectors, arrays and plain values. `file` is replaced
atomically. An array that is reached twice is stored once. `metadata` is a dict or a named tuple,
which `load(file, ".metadata")` reads. `compress` makes the file smaller without loss.
"""
function save(
    file::AbstractString, @nospecialize(tree); metadata = nothing, fsync = true, compress = false
)
    with_writer(file, fsync, compress) do writer
        saver = Saver(file, writer, IdDict(), Dict(), metadata !== nothing)
        store(saver, is_container(tree) ? "" : ".value", tree)
        metadata === nothing || store(saver, ".metadata", metadata)
    end
    return nothing
end

is_container(value) = false
is_container(::Union{NamedTuple,AbstractDict}) = true
is_container(items::Tuple) = !packs(items)
is_container(items::AbstractVector) = !haskey(DTYPES, eltype(items)) && !packs(items)
is_container(group::Group) = !(attribute(group, "type") in ("sparse", "quantized", "uninitialized"))

function packs(@nospecialize(items))
    length(items) >= SHORTEST_PACKED || return false
    element = typeof(first(items))
    return haskey(SCALAR_TYPES, element) && all(item -> item isa element, items)
end

function refuse(saver, path, what, remedy)
    throw(Error(:unsupported, "$(saver.file): $(shown(path)) is $what; $remedy"))
end

function store(saver::Saver, path::String, @nospecialize(value))
    target = first_path(saver, path, value)
    target == path || return @checked link(saver.writer::Handle, path::Cstring, target::Cstring)
    return encode(saver, path, value)
end

function first_path(saver::Saver, path::String, @nospecialize(value))
    if value isa Union{AbstractArray,AbstractDict} && ismutable(value)
        return get!(saver.paths, value, path)
    end
    # Ranks agree on a value only if it is one node, and a plain value has no identity to go by.
    is_plain = value isa Union{Nothing,Number,String,Symbol,Base.CodeUnits}
    own = is_plain ? match(r"^\.ranks/\.\d+/(.+)"s, path) : nothing
    own === nothing && return path
    return get!(saver.of_ranks, (String(own[1]), typeof(value), value), path)
end

function add_group(saver, path, type, attributes, @nospecialize(items))
    with_c_attributes(Attributes(attributes)) do list
        @checked add_group(
            saver.writer::Handle,
            path::Cstring,
            type::Cstring,
            list::Ptr{CAttribute},
            length(list)::Csize_t,
        )
    end
    for (key, value) in items
        name = name_of(key)
        if name === nothing
            refuse(saver, path, "keyed by a $(typeof(key))", "use strings, symbols or integers")
        end
        below(path, name) == ".metadata" && saver.has_new_metadata && continue
        store(saver, below(path, name), value)
    end
end

function add_dataset(saver, path, data::Array, attributes, dtype = DTYPES[eltype(data)])
    shape = Int64[reverse(size(data))...]
    item_size = dtype == "string" ? pop!(shape) : sizeof(eltype(data))
    with_c_attributes(Attributes(attributes)) do list
        @checked add_dataset(
            saver.writer::Handle,
            path::Cstring,
            dtype::Cstring,
            item_size::Csize_t,
            length(shape)::Csize_t,
            shape::Ptr{Int64},
            data::Ptr{Cvoid},
            list::Ptr{CAttribute},
            length(list)::Csize_t,
        )
    end
end

add_text(saver, path, text, attributes) =
    add_dataset(saver, path, isempty(text) ? [0x00] : collect(codeunits(text)), attributes, "string")

function add_sequence(saver, path, type, items::Vector{Any})
    packs(items) && return add_dataset(saver, path, identity.(items), ["type" => type])
    add_group(saver, path, type, [], (string(i - 1) => item for (i, item) in enumerate(items)))
end

function encode(saver, path, value)
    remedy = "turn it into named tuples and arrays first, as Flux.state does"
    refuse(saver, path, "a $(typeof(value))", remedy)
end

encode(saver, path, ::Nothing) = @checked set_none(saver.writer::Handle, path::Cstring)

encode(saver, path, name::Symbol) =
    add_text(saver, path, String(name), ["type" => "str", "julia" => "Symbol"])

function encode(saver, path, value::AbstractString)
    text = String(value)
    @checked set_string(saver.writer::Handle, path::Cstring, text::Ptr{UInt8}, sizeof(text)::Csize_t)
end

function encode(saver, path, number::Number)
    if haskey(DTYPES, typeof(number))
        type = get(SCALAR_TYPES, typeof(number), "numpy_scalar")
        return add_dataset(saver, path, fill(number), ["type" => type])
    end
    number isa Integer || refuse(saver, path, "a $(typeof(number))", "convert it to a Float64")
    typemin(Int64) <= number <= typemax(Int64) && return encode(saver, path, Int64(number))
    digits = string(abs(big(number)); base = 16)
    add_text(saver, path, (number < 0 ? "-0x" : "0x") * digits, ["type" => "int"])
end

encode(saver, path, bytes::Base.CodeUnits{UInt8}) =
    add_dataset(saver, path, collect(bytes), ["type" => "bytes"])

function encode(saver, path, array::AbstractArray)
    if haskey(DTYPES, eltype(array))
        add_dataset(saver, path, convert(Array, array), ["device" => "cpu"])
    elseif array isa AbstractVector
        add_sequence(saver, path, "list", collect(Any, array))
    else
        refuse(saver, path, "a $(typeof(array))", "make it an array of numbers, or a vector")
    end
end

encode(saver, path, dataset::Dataset) =
    add_dataset(saver, path, dataset.data, dataset.attributes, dataset.dtype)

encode(saver, path, @nospecialize(items::Tuple)) =
    add_sequence(saver, path, "tuple", Any[items...])

function encode(saver, path, @nospecialize(fields::NamedTuple))
    items = Pair{Any,Any}[name => getfield(fields, name) for name in fieldnames(typeof(fields))]
    add_group(saver, path, "dict", [], items)
end

encode(saver, path, group::Group) =
    add_group(saver, path, attribute(group, "type", "dict"), getfield(group, :attributes), group)

function encode(saver, path, dict::AbstractDict)
    symbols = count(key -> key isa Symbol, keys(dict))
    if 0 < symbols < length(dict)
        refuse(saver, path, "keyed by both symbols and other values", "use one kind")
    end
    # A Dict's own order changes from one process to the next.
    items = sort!(collect(Pair{Any,Any}, dict); by = item -> something(name_of(item.first), ""))
    add_group(saver, path, "dict", ["julia" => symbols > 0 ? "Dict{Symbol}" : "Dict"], items)
end
