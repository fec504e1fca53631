# Keys as names, and back (spec/format.md, "Names").

"A key of a [`Group`](@ref) that is a name as it stands: a reserved one, or a label."
struct Name
    text::String
end

const CONSTANTS = Dict("@None" => nothing, "@True" => true, "@False" => false)

below(path::String, name::String) = isempty(path) ? name : "$path/$name"
shown(path::String) = isempty(path) ? "the root" : path

# Nothing, for a key that has no spelling.
name_of(key) = nothing
name_of(key::Name) = key.text
name_of(::Nothing) = "@None"
name_of(key::Bool) = key ? "@True" : "@False"
name_of(key::Integer) = typemin(Int64) < key <= typemax(Int64) ? "@$key" : nothing
name_of(key::Symbol) = name_of(String(key))

function name_of(key::AbstractString)
    isempty(key) && return "%"
    return join(
        c in "%/\x7f" || c < ' ' || '\ud800' <= c <= '\udfff' || (i == 1 && c in ".@") ?
        join("%" * uppercase(string(byte; base = 16, pad = 2)) for byte in codeunits(string(c))) :
        c for (i, c) in enumerate(key)
    )
end

function key_of(name::String)
    name[1] == '.' && return Name(name)
    if name[1] == '@'
        haskey(CONSTANTS, name) && return CONSTANTS[name]
        number = tryparse(Int64, name[2:end])
        return number !== nothing && name_of(number) == name ? number : Name(name)
    end
    name == "%" && return ""
    return replace(name, r"(%[0-9A-F]{2})+" => run -> String(hex2bytes(replace(run, "%" => ""))))
end
