# The file of "failover --fencers". Paths are relative to this file.
confirmDelay: 3s # The time between the two readings that prove a machine off.
nodes:
  w1:
    redfish:
      url: https://192.0.2.11 # Add /redfish/v1/Systems/ID if the BMC has several systems.
      username: fencer
      passwordFile: secrets/w1
      caFile: bmc-ca.crt # Or insecureSkipVerify: true, which exposes the password and the proof to the network.
      uuid: 38947555-7742-3448-3784-823347823834 # Optional: the system's expected UUID.
  w2:
    agent:
      program: fence_ipmilan
      options: {ip: 192.0.2.12, username: fencer, lanplus: true}
      optionFiles: {password: secrets/w2}
