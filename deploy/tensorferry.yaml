arena: 8GiB
http: 9400 # gpu0's; gpu1 takes 9401
drain-timeout: 30s
log-format: json
