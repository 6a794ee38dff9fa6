package link

// KeepUser, in the environment of a process, says that its agent cannot let it change its user.
const KeepUser = "NETAGENT_KEEP_USER=1"
