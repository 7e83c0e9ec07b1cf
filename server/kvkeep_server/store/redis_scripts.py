"""The Redis store's keys, and the Lua scripts that change them. A script makes a check and its change atomic."""

from kvkeep_server.store.base import Key

PREFIX = "kvkeep:"
FORMAT, MIGRATING = f"{PREFIX}format", f"{PREFIX}migrating"
# Sorted sets that index the sessions: by name, by their last turn's time, and by `chat_key` or an exchange's digest.
NAMES, AGES, CHAT_NAMES, CHAT_AGES, CHAT_KEYS = (
    f"{PREFIX}{name}" for name in ("names", "ages", "chat-names", "chat-ages", "chat-keys")
)


def member(key: Key) -> str:
    return f"{key.owner}/{key.session_id}"


def session_hash(key: Key) -> str:
    return f"{PREFIX}session:{member(key)}"


def parts_hash(key: Key) -> str:
    return f"{PREFIX}parts:{member(key)}"


def exchanges_hash(key: Key) -> str:
    """Return the key of the Redis hash that holds a chat's exchanges. Its fields are named `DIGEST ID`."""
    return f"{PREFIX}exchanges:{member(key)}"


def script_keys(key: Key) -> list[str]:
    return [session_hash(key), parts_hash(key), exchanges_hash(key), NAMES, AGES, CHAT_NAMES, CHAT_AGES, CHAT_KEYS]


# Every script gets `script_keys`, and as arguments the session's owner and id followed by its own.
_COMMON = """
local session, parts, exchanges, names, ages, chat_names, chat_ages, chat_keys = unpack(KEYS)
local owner, id = ARGV[1], ARGV[2]
local member = owner .. '/' .. id
local function chat_member(chat_key) return owner .. '/' .. chat_key .. ' ' .. id end
local function unlist_chat_key()
  local chat_key = redis.call('HGET', session, 'chat_key')
  if chat_key then redis.call('ZREM', chat_keys, chat_member(chat_key)) end
end
local function drop_exchanges()
  for _, field in ipairs(redis.call('HKEYS', exchanges)) do
    redis.call('ZREM', chat_keys, chat_member(string.match(field, '%S+')))
  end
  redis.call('UNLINK', exchanges)
end
local function delete()
  unlist_chat_key()
  for _, index in ipairs({names, ages, chat_names, chat_ages}) do redis.call('ZREM', index, member) end
  redis.call('UNLINK', parts)
  return redis.call('UNLINK', session)
end
"""


def _script(body: str, when_full: bool = False) -> str:
    return f"#!lua{' flags=allow-oom' if when_full else ''}{_COMMON}{body}"


APPEND = _script("""
local life, revision, summary, chat_key, created, record, old_life, old_revision, drops = unpack(ARGV, 3, 11)
local stored_life, stored_revision = unpack(redis.call('HMGET', session, 'life', 'revision'))
if stored_life == life and redis.call('HGET', session, 'turn:' .. revision) == record then
  return 1  -- a repeat of this very write, whose answer was lost
end
if old_life ~= '' then
  if stored_life ~= old_life or stored_revision ~= old_revision then return 0 end
  delete()
elseif (stored_life or life) ~= life or tonumber(stored_revision or 0) + 1 ~= tonumber(revision) then
  return 0
end
local time = redis.call('TIME')
local now = string.format('%d.%06d', time[1], time[2])
redis.call('HSET', session, 'life', life, 'revision', revision, 'summary', summary, 'updated', now)
redis.call('HSET', session, 'turn:' .. revision, record)
redis.call('HSETNX', session, 'created', tonumber(created) > 0 and created or now)
redis.call('ZADD', ages, now, member)
if chat_key == '' then
  redis.call('ZADD', names, 0, member)
else
  unlist_chat_key()
  redis.call('HSET', session, 'chat_key', chat_key)
  redis.call('ZADD', chat_keys, 0, chat_member(chat_key))
  redis.call('ZADD', chat_names, 0, member)
  redis.call('ZADD', chat_ages, now, member)
  if drops == '1' then drop_exchanges() end
  for at = 12, #ARGV, 3 do  -- an exchange's id, digest and data
    redis.call('HSET', exchanges, ARGV[at + 1] .. ' ' .. ARGV[at], ARGV[at + 2])
    redis.call('ZADD', chat_keys, 0, chat_member(ARGV[at + 1]))
  end
end
return 1
""")
SAVE_PART = _script("""
local life, name, data = unpack(ARGV, 3)
if redis.call('HGET', session, 'life') == life then redis.call('HSET', parts, name, data) end
""")
DELETE_IF_OLDER = _script(
    """
local cutoff = ARGV[3]
if cutoff and tonumber(redis.call('ZSCORE', ages, member) or 0) > tonumber(cutoff) then return 0 end
drop_exchanges()
return delete()
""",
    when_full=True,
)
FROM_FORMAT_1 = _script(
    """
local age, snapshot = redis.call('ZSCORE', ages, member), redis.call('HGET', session, 'snapshot')
if not age then return end
redis.call('HSETNX', session, 'created', age)
redis.call('HSETNX', session, 'updated', age)
if snapshot then
  redis.call('HDEL', session, 'snapshot')
  redis.call('HSETNX', parts, 'snapshot', snapshot)
end
""",
    when_full=True,
)
