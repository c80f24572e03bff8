package rotate

// The strings in this file are stored in journals, on nodes or in the cluster, and must not change.

// Credential is a CA or key that can be rotated.
type Credential string

// The credentials.
const (
	// ClusterCA issues the certificates of the apiservers, the kubelets and the kubeconfigs.
	ClusterCA Credential = "ca"
	// EtcdCA issues the certificates of the etcd members and their clients.
	EtcdCA Credential = "etcd-ca"
	// FrontProxyCA issues the certificate with which an apiserver authenticates to aggregated API servers.
	FrontProxyCA Credential = "front-proxy-ca"
	// ServiceAccountKey signs the tokens of service accounts.
	ServiceAccountKey Credential = "service-account-key"
	// EncryptionKey encrypts objects in etcd. Its rotation in a cluster without encryption at rest encrypts the Secrets.
	EncryptionKey Credential = "encryption-key"
)

// Phase selects what a run of a [Rotation] does.
type Phase string

// The phases.
const (
	// Start creates the new credential and switches the cluster to it. The old one remains valid.
	Start Phase = "start"
	// Complete drops the old credential, on proof that nothing in the cluster depends on it. It cannot be undone.
	Complete Phase = "complete"
	// Revert switches the cluster back to the old credential and drops the new one. It can follow an unfinished Start.
	Revert Phase = "revert"
)

// The keys in the data of the records of [ServiceAccountKey] and [EncryptionKey].
const (
	oldSigningKeyField = "old.key"
	newSigningKeyField = "new.key"
	// oldConfigField holds the EncryptionConfiguration before the rotation. It is empty if there was none.
	oldConfigField = "oldConfig"
	keyNameField   = "keyName"
	keySecretField = "keySecret"
)

const (
	// keyNamePrefix starts the name of a new encryption key, which is stored in each value that the key encrypts.
	keyNamePrefix = "quorate-"
	// firstConfigFile is in the certificates directory of a cluster that had no encryption.
	firstConfigFile = "encryption-config.yaml"
	// archiveInfix joins the path of an EncryptionConfiguration and a new key's name. That file holds both keys.
	archiveInfix = ".archive-"
)

// The names of the steps and passes that rotate [ServiceAccountKey].
const (
	addPublicKeyStepName      = "add the new service-account public key"
	trustKeyPassName          = "trust the service-account key"
	replaceSigningKeyStepName = "replace the service-account signing key"
	signPassName              = "sign with the service-account key"
	podTokensPassName         = "refresh the tokens of pods"
	tokenFilesStepName        = "wait for the kubelets to replace the token files"
	controllerTokensPassName  = "refresh the tokens of controllers"
	tokenReloadStepName       = "wait for clients to reload their tokens"
	verifyTokensStepName      = "verify that no token of the retired key is in use"
	staleTokensStepName       = "verify that pods reload their tokens"
	clearSecretsStepName      = "clear the unused token Secrets of the retired key"
	verifySecretsStepName     = "verify that every token Secret has a token"
	removePublicKeyStepName   = "remove the retired service-account public key"
	dropPublicKeyPassName     = "drop the service-account key"
	deleteUploadStepName      = "delete the uploaded service-account key"
)

// The names of the steps and passes that rotate [EncryptionKey]. stageStepPrefix precedes the name of a pass.
const (
	stageStepPrefix           = "configure the apiservers to "
	newReadsPassName          = "decrypt with the new key"
	newWritesPassName         = "encrypt with the new key"
	oldWritesPassName         = "encrypt with the old key"
	newOnlyPassName           = "drop the old encryption key"
	oldOnlyPassName           = "drop the new encryption key"
	rewriteStepName           = "re-encrypt the stored objects"
	verifyScanStepName        = "verify that no stored value has the old encryption key"
	archiveStepName           = "save both encryption keys for earlier backups"
	removeFirstConfigStepName = "remove the file of a first encryption"
	recordFlagStepName        = "record a first encryption in kubeadm-config"
)

// The action IDs and memo keys of those steps.
const (
	recordTimeAction = "record time"
	rewriteAction    = "rewrite"
	countMemo        = "count"
	stalledMemo      = "stalled"
)

// The names of the steps that all credentials share.
const (
	preflightStepFormat = "preflight to %s the rotation of %s"
	beginStepName       = "record the phase"
	endStepName         = "record the end of the phase"
)

// convergeAction is the ID of the action of a step from newConvergeStep.
const convergeAction = "converge"

// The names of the steps and passes that rotate CAs.
const (
	checkSignersStepName    = "check that every node signs with the new key"
	checkSwitchedStepName   = "check that the cluster uses the new CA"
	checkDependentsStepName = "check that nothing depends on the retiring CA"
	kubeconfigPodsStepName  = "check the pods that mount admin.conf"
	earlierPodsStepName     = "check the pods that started before the new CA"
	writeSignerStepName     = "give the signer a file of its own"
	signerPassName          = "move the signer"
	addTrustStepName        = "add the new CA to every bundle"
	trustPassName           = "load the bundles"
	verifyTrustStepName     = "verify that every server accepts the new CA"
	issueStepName           = "reissue every certificate"
	switchPassName          = "load the certificates"
	verifySwitchStepName    = "verify the reissued certificates"
	removeTrustStepName     = "remove the retiring CA from every bundle"
	dropServersPassName     = "unload the CA from the servers"
	dropClientsPassName     = "unload the CA from the clients"
	verifyRejectionStepName = "verify that every server rejects the retiring CA"
	removeRemainsStepName   = "remove the remaining copies of the retiring CA"
	verifyDropStepName      = "verify the bundles of pods"
)

// The keys in the data of a CA's record. Those of the two CAs have the suffixes ".crt" and ".key".
const (
	oldCAName           = "old"
	newCAName           = "new"
	crossCertificateKey = "cross.crt"
	leafValidityKey     = "certificateValidityPeriod"
)

const (
	// signerFileName is in the certificates directory during a rotation of [ClusterCA].
	signerFileName = "rotation-signer.pem"
	// ignoreAnnotation, with the value "true", exempts an object from the search for dependents of a CA.
	ignoreAnnotation = "quorate.io/ignore-in-rotation"
)
