# Every key is optional, and is shown here with its default. To change one, remove the "# " at the start of its line,
# and of the lines that it is nested under. PIPELINE_* variables override this file, and flags override both.
# ${NAME} in a value is replaced by that environment variable.
# Write a duration as seconds or as 5ms, 2m, 1h or 1d, and a size as bytes or as 64MB or 64MiB.
# docs/configuration.md explains every key.

# host: 127.0.0.1       # to let other machines in, also set api_keys or `open: true`
# port: 8080            # 0 takes any free port
# api_keys: []          # such as ["${API_KEY}"]; callers send `Authorization: Bearer KEY`
# open: false           # true lets a server without keys use any address and any host name
# root_path: ""         # the path prefix under which a proxy serves the pipeline, such as /ml/embed
# cors_origins: []      # origins whose web pages may call the server, such as [https://app.example.com]

# worker_keys: []       # keys for remote workers (`pipeline worker --connect`); without one, none can connect
# worker_socket: null   # their Unix socket on this machine; by default, workers.sock in the state folder

# webhook_hosts: []     # the only hosts that webhooks may be sent to, such as [hooks.example.com, "10.0.0.5:9000"]
# webhook_secret: null  # signs webhooks; base64, with or without whsec_ in front, such as ${WEBHOOK_SECRET}
# notice_webhook: null  # a URL that receives notices, which are messages for the server's operator

# task: null            # embeddings, chat, rerank or transcription: the pipeline then answers OpenAI's clients at /v1
# name: null            # the name that it lists at /v1/models; by default, the example's or the folder's
# version: null         # a label in front of each stage's version, such as 2.1; change it with the weights

# pipelines: {}         # to serve several, each one's name and folder, such as {embed: ./embed, chat: ./chat}
# teams: {}             # keys that see only their own jobs, such as {search: {keys: ["${SEARCH_KEY}"], share: 2}}

# state: .pipeline      # the folder in which jobs are stored; keep it on a local disk
# index: sqlite         # the jobs' database; for several machines, postgresql://user:password@host/database
# durability: process   # jobs survive the death of any process; with `power`, they also survive a power cut
# queue_timeout: 1h     # an input times out if it is still waiting, at any stage, this long after submission
# keep_results: 1h      # how long you can read a job after it has ended
# drain: 25s            # how long a server that is stopping waits for work in progress
# job_log: null         # logs each job that fails or takes at least this long, such as 5s
# log_format: text      # or json

# limits:
#   body: 100MB         # the largest request body, both before and after decompression
#   inputs: 10000       # the most inputs in one job
#   queued: 100000      # the most unfinished inputs across all jobs; beyond it, new jobs get status 429
#   nesting: 100        # how deeply lists and objects may be nested in one input
#   values: 40000000    # the most numbers, strings, lists and objects in one request
#   parts: 200000       # the most parts into which Many may split one input, counting parts of parts

# stages:
#   default:                # these settings apply to every stage
#     workers: 1            # how many processes load the model; with 0, run them with `pipeline worker`
#     max_workers: null     # lets the stage grow to this many while inputs queue up and more workers help
#     unload_after: null    # ends the stage's workers after this long without work; the next input loads them
#     batch_size: auto      # the most inputs in one call; auto finds the size by measuring
#     max_batch_size: 256   # the largest size that auto may choose
#     max_wait: auto        # how long to wait for a batch to fill; auto waits only when that is worthwhile
#     concurrency: 1        # how many calls each worker makes at once, for a stage that waits for an API
#     rate_limit: null      # the most inputs (50/s, 3000/m) or calls (50 calls/s), over all the stage's workers
#     timeout: 5m           # the time limit for one call of the predictor; loading has no limit
#     attempts: 3           # how many times an input, run by itself, may crash a worker before it fails
#     validate: false       # with true, each input is converted to the predictor's annotation, or fails
#     after: null           # for one stage: those whose outputs it reads, such as [predictor_1, input]
#     gather: false         # with true, the stage receives all the parts of an input as one list
#     batch_by: []          # inputs share a batch only if these params are equal, such as [language]
#     devices: null         # the GPUs to spread the workers over, such as [0, 1]; [] hides all GPUs
#     ranks: 1              # how many processes make up one worker, for a model split over devices
#     python: null          # the interpreter of another environment, such as venv/bin/python
#     env: {}               # environment variables for the stage, such as {HF_HOME: /models}
#     health_url: null      # the health check of a service that the stage calls; work waits while it fails
#     health_token: null    # a bearer token to send to health_url
#   predictor_2:            # settings for one stage, named after its file; they override default
#     workers: 1
