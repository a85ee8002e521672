# For photos/date=2026-03-01/... Each run does the photos that are new.
task: detect
input: {uri: photos/, allow_empty: true}
output: {uri: out/photos, partition_by: [date]}
