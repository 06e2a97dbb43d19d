-- Every call of the Redis response store. ARGV has the name of a function below, then the
-- settings, then the function's own arguments. `backend.py` says what each one does.
--
-- The keys, after the prefix:
--   version, bytes   The format's version, and the size of all that is stored.
--   leases           The running responses, scored by the end of their lease.
--   expiries         The responses that have ended, scored by their expiry.
--   response:ID      A hash: its state, its snapshot, its job, and its log's entries by index.
--   turn:ID          A hash: its input, its output, its parent and its number of children.
local PREFIX = 'kvferry:responses:'
local VERSION, BYTES = PREFIX .. 'version', PREFIX .. 'bytes'
local LEASES, EXPIRIES = PREFIX .. 'leases', PREFIX .. 'expiries'
local EXPIRED_PER_CALL = 256

local version, first_epoch = ARGV[2], ARGV[3]
local overhead, foreign_leases = tonumber(ARGV[4]), tonumber(ARGV[5])
local limit, lease_ms, ttl_ms = tonumber(ARGV[6]), tonumber(ARGV[7]), tonumber(ARGV[8])
local FIRST_ARGUMENT = 9
local time = redis.call('TIME')
local now = time[1] * 1000 + math.floor(time[2] / 1000)

local function response(id) return PREFIX .. 'response:' .. id end
local function turn(id) return PREFIX .. 'turn:' .. id end
local function field(key, name) return redis.call('HGET', key, name) or '' end
local function exists(key) return redis.call('EXISTS', key) == 1 end
local function is_running(id) return redis.call('ZSCORE', LEASES, id) and true end
local function is_held(id, epoch) return is_running(id) and field(response(id), 'epoch') == epoch end

local function is_visible(id, owner)
  local expiry = redis.call('ZSCORE', EXPIRIES, id)
  return redis.call('HGET', response(id), 'owner') == owner
    and not (expiry and tonumber(expiry) <= now)
end

local function charge(key, bytes)
  redis.call('HINCRBY', key, 'bytes', bytes)
  redis.call('INCRBY', BYTES, bytes)
end

local function put(key, name, data)
  charge(key, #data - redis.call('HSTRLEN', key, name))
  redis.call('HSET', key, name, data)
end

local function drop(key)
  local bytes = redis.call('HGET', key, 'bytes') or 0
  redis.call('UNLINK', key)
  redis.call('DECRBY', BYTES, bytes)
end

local function drop_unused_turns(id)
  while field(turn(id), 'children') == '0' and not exists(response(id)) do
    local parent = field(turn(id), 'parent')
    drop(turn(id))
    if exists(turn(parent)) then redis.call('HINCRBY', turn(parent), 'children', -1) end
    id = parent
  end
end

local function remove(id)
  drop(response(id))
  redis.call('ZREM', LEASES, id)
  redis.call('ZREM', EXPIRIES, id)
  drop_unused_turns(id)
end

local function make_room(bytes)
  if bytes > limit then return false end
  while (redis.call('GET', BYTES) or 0) + bytes > limit do
    local oldest = redis.call('ZRANGE', EXPIRIES, 0, 0)[1]
    if not oldest then return false end
    remove(oldest)
  end
  return true
end

local function add_entry(id, entry)
  put(response(id), redis.call('HINCRBY', response(id), 'entries', 1) - 1, entry)
end

local FULL = redis.error_reply('STORE_FULL of responses')
local calls = {}

function calls.check() return 1 end

function calls.create(id, owner, fingerprint, parent, input, snapshot, job)
  if parent ~= '' and not exists(turn(parent)) then return 0 end
  redis.call('SET', VERSION, version)
  -- First, so that making room can't take the parent's turn.
  if parent ~= '' then redis.call('HINCRBY', turn(parent), 'children', 1) end
  redis.call('HSET', turn(id), 'parent', parent, 'children', 0)
  if not make_room(overhead + #input + #snapshot + #job) then
    drop_unused_turns(id)
    return FULL
  end
  redis.call('HSET', response(id), 'owner', owner, 'fingerprint', fingerprint,
    'epoch', first_epoch, 'crashes', 0, 'entries', 0)
  charge(turn(id), overhead)
  put(turn(id), 'input', input)
  put(response(id), 'snapshot', snapshot)
  put(response(id), 'job', job)
  redis.call('ZADD', LEASES, now + lease_ms, id)
  return 1
end

function calls.append(id, epoch, index, entry)
  if not is_held(id, epoch) then return 0 end
  if field(response(id), 'entries') == index then
    if not make_room(#entry) then return FULL end
    add_entry(id, entry)
    redis.call('HSET', response(id), 'crashes', 0)
  end
  return 1
end

function calls.finish(id, epoch, snapshot, output, entry)
  if not is_held(id, epoch) then return 0 end
  local key = response(id)
  local freed = redis.call('HSTRLEN', key, 'snapshot') + redis.call('HSTRLEN', key, 'job')
  if #output + #entry > 0 and not make_room(#snapshot + #output + #entry - freed) then
    return FULL
  end
  redis.call('ZREM', LEASES, id)
  redis.call('ZADD', EXPIRIES, now + ttl_ms, id)
  put(key, 'job', '')
  put(key, 'snapshot', snapshot)
  put(turn(id), 'output', output)
  if #entry > 0 then add_entry(id, entry) end
  return 1
end

function calls.renew(leases)
  local lost = {}
  for id, epoch in pairs(cjson.decode(leases)) do
    if is_held(id, tostring(epoch)) then
      redis.call('ZADD', LEASES, now + lease_ms, id)
    else
      table.insert(lost, id)
    end
  end
  return lost
end

function calls.release(id, epoch)
  if not is_held(id, epoch) then return end
  redis.call('ZADD', LEASES, now, id)
  redis.call('HINCRBY', response(id), 'epoch', 1)
  redis.call('HINCRBY', response(id), 'crashes', -1)
end

function calls.claim(...)
  local is_served = {}
  for _, fingerprint in ipairs({...}) do is_served[fingerprint] = true end
  for _, id in ipairs(redis.call('ZRANGEBYSCORE', LEASES, '-inf', now)) do
    local key = response(id)
    local made_by = field(key, 'fingerprint')
    if not exists(key) then  -- Redis evicted it, under a maxmemory-policy that allows that.
      remove(id)
    elseif is_served[made_by]
      or redis.call('ZSCORE', LEASES, id) + foreign_leases * lease_ms <= now then
      redis.call('ZADD', LEASES, now + lease_ms, id)
      return {id, redis.call('HINCRBY', key, 'epoch', 1), field(key, 'owner'), made_by,
        redis.call('HINCRBY', key, 'crashes', 1), field(key, 'snapshot'), field(key, 'job')}
    end
  end
end

function calls.get(id, owner)
  if not is_visible(id, owner) then return end
  local key = response(id)
  return {field(key, 'epoch'), is_running(id) and 1 or 0, field(key, 'entries'),
    field(key, 'snapshot')}
end

function calls.read_log(id, owner, start, count)
  if not is_visible(id, owner) then return end
  local entries = {}
  for index = start, math.min(start + count, field(response(id), 'entries')) - 1 do
    table.insert(entries, field(response(id), index))
  end
  return {entries, is_running(id) and 1 or 0}
end

function calls.conversation(id, owner)
  if not is_visible(id, owner) then return end
  local newest_first = {}
  while id ~= '' do
    if not exists(turn(id)) then return end
    table.insert(newest_first, {field(turn(id), 'input'), field(turn(id), 'output')})
    id = field(turn(id), 'parent')
  end
  return newest_first
end

function calls.delete(id, owner)
  if not is_visible(id, owner) then return 0 end
  remove(id)
  return 1
end

function calls.expire()
  local expired = redis.call('ZRANGEBYSCORE', EXPIRIES, '-inf', now, 'LIMIT', 0, EXPIRED_PER_CALL)
  for _, id in ipairs(expired) do remove(id) end
end

local found = redis.call('GET', VERSION)
if found and found ~= version then return redis.error_reply('FORMAT_VERSION ' .. found) end
return calls[ARGV[1]](unpack(ARGV, FIRST_ARGUMENT))
