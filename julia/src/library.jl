# The C ABI of portackpt.h.

const ABI_VERSION = 3
const NO_VERIFY, NO_FSYNC, COMPRESS = 1, 2, 4
const TEXT, INTEGER, INTEGERS = 0, 1, 2
const CODES =
    (:format, :corrupt, :unsupported, :limit, :mismatch, :system, :argument, :memory, :internal)

"""
Any failure to read or write a checkpoint. Its `code` is one of $(join(repr.(CODES), ", ")).
"""
struct Error <: Exception
    code::Symbol
    message::String
end

Base.showerror(io::IO, error::Error) = print(io, "Portackpt.Error: ", error.message)

const LIBRARY = Ref(C_NULL)

# Opened on first use, so that precompiling needs no library.
function library()
    LIBRARY[] == C_NULL || return LIBRARY[]
    name = get(ENV, "PORTACKPT_LIBRARY", "libportackpt_c")
    handle = Libdl.dlopen(name; throw_error = false)
    remedy = "build it with CMake and put its path in the environment variable PORTACKPT_LIBRARY"
    handle === nothing && throw(Error(:system, "cannot load the library $name; $remedy"))
    if ccall(Libdl.dlsym(handle, :portackpt_abi_version), UInt32, ()) < ABI_VERSION
        throw(Error(:unsupported, "the library $name is too old; $remedy"))
    end
    return LIBRARY[] = handle
end

symbol(name::Symbol) = Libdl.dlsym(library(), name)

# Like @ccall, for a function that returns a status.
macro checked(call)
    name = QuoteNode(Symbol(:portackpt_, call.args[1]))
    types = Expr(:tuple, (argument.args[2] for argument in call.args[2:end])...)
    values = (esc(argument.args[1]) for argument in call.args[2:end])
    return :(check(ccall(symbol($name), Int32, $types, $(values...))))
end

# The message belongs to the thread, so nothing here may let the task move to another.
function check(status::Int32)
    status == 0 && return nothing
    message = unsafe_string(ccall(symbol(:portackpt_last_error), Cstring, ()))
    throw(Error(get(CODES, status, :internal), message))
end

struct CAttribute
    name::Ptr{UInt8}
    kind::Int32
    text::Ptr{UInt8}
    integers::Ptr{Int64}
    count::Csize_t
end

struct CNode
    type::Ptr{UInt8}
    device::Ptr{UInt8}
    dtype::Ptr{UInt8}
    id::UInt64
    nbytes::UInt64
    item_size::Csize_t
    rank::Csize_t
    shape::Ptr{Int64}
    child_count::Csize_t
    children::Ptr{Ptr{UInt8}}
    attribute_count::Csize_t
    attributes::Ptr{CAttribute}
end

const Handle = Ptr{Cvoid}
const Attributes = Vector{Pair{String,Union{String,Int64,Vector{Int64}}}}

struct Info
    type::String
    dtype::Union{String,Nothing}  # a group has none
    id::UInt64
    item_size::Int
    shape::Vector{Int64}
    children::Vector{String}
    attributes::Attributes
end

copied(items::Ptr{T}, count) where {T} = T[unsafe_load(items, i) for i in 1:count]

function value_of(attribute::CAttribute)
    attribute.kind == TEXT && return unsafe_string(attribute.text)
    integers = copied(attribute.integers, attribute.count)
    return attribute.kind == INTEGER ? only(integers) : integers
end

function info(reader::Handle, path::String)
    pointer = Ref{Ptr{CNode}}()
    @checked info(reader::Handle, path::Cstring, pointer::Ref{Ptr{CNode}})
    node = unsafe_load(pointer[])
    attributes = copied(node.attributes, node.attribute_count)
    return Info(
        unsafe_string(node.type),
        node.dtype == C_NULL ? nothing : unsafe_string(node.dtype),
        node.id,
        node.item_size,
        copied(node.shape, node.rank),
        unsafe_string.(copied(node.children, node.child_count)),
        [unsafe_string(each.name) => value_of(each) for each in attributes],
    )
end

# Calls `use` with the attributes as C has them, and keeps their memory alive meanwhile.
function with_c_attributes(use, attributes::Attributes)
    held = [name => value isa Int64 ? [value] : value for (name, value) in attributes]
    GC.@preserve held use(CAttribute[
        value isa String ? CAttribute(pointer(name), TEXT, pointer(value), C_NULL, 0) :
        CAttribute(
            pointer(name),
            given isa Int64 ? INTEGER : INTEGERS,
            C_NULL,
            pointer(value),
            length(value),
        ) for ((name, value), (_, given)) in zip(held, attributes)
    ])
end

function with_reader(use, file::AbstractString, verify::Bool, base)
    reader = Ref{Handle}()
    @checked reader_open_with_base(
        file::Cstring,
        something(base, C_NULL)::Cstring,
        (verify ? 0 : NO_VERIFY)::UInt32,
        reader::Ref{Handle},
    )
    try
        return use(reader[])
    finally
        ccall(symbol(:portackpt_reader_close), Cvoid, (Handle,), reader[])
    end
end

function with_writer(use, file::AbstractString, fsync::Bool, compress::Bool)
    writer = Ref{Handle}()
    flags = (fsync ? 0 : NO_FSYNC) | (compress ? COMPRESS : 0)
    @checked writer_open(file::Cstring, flags::UInt32, writer::Ref{Handle})
    try
        use(writer[])
        @checked commit(writer[]::Handle)
    finally
        ccall(symbol(:portackpt_writer_close), Cvoid, (Handle,), writer[])
    end
end
