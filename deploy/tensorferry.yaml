arena: 8GiB
http: 7450 # gpu0's; gpu1 takes 7451
drain-timeout: 30s
log-format: json
