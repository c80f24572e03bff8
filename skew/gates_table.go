package skew

import "strings"

// GateState is the state of a feature gate that restricts its settings.
type GateState string

// The states in which at least one setting of the gate prevents a component from starting.
const (
	GateLockedOn  GateState = "locked to true"
	GateLockedOff GateState = "locked to false"
	GateRemoved   GateState = "removed"
)

// FeatureGate is the state of a Kubernetes feature gate from one minor on.
type FeatureGate struct {
	Name   string
	In     Version
	State  GateState
	Source string
}

// listEarlyGateChanges returns the changes from 1.29 up to the first snapshot. It lists earlier locks under 1.29.
func listEarlyGateChanges() []FeatureGate {
	var gates []FeatureGate
	add := func(minor int, state GateState, names string) {
		for _, name := range strings.Fields(names) {
			gates = append(gates, FeatureGate{
				Name: name, In: newKubernetesSeries(minor), State: state,
				Source: "the metrics and startup errors of that release's kube-scheduler",
			})
		}
	}
	add(29, GateLockedOff, `ExperimentalHostUserNamespaceDefaulting`)
	add(29, GateLockedOn, `
		APIListChunking APIPriorityAndFairness APISelfSubjectReview CPUManager CSIMigrationAzureFile CSINodeExpandSecret
		CustomResourceValidationExpressions EfficientWatchResumption ExpandedDNSConfig IPTablesOwnershipCleanup JobReadyPods
		KMSv2 KMSv2KDF KubeletPodResources KubeletPodResourcesGetAllocatable LegacyServiceAccountTokenTracking
		MinimizeIPTablesRestore NodeOutOfServiceVolumeDetach ProxyTerminatingEndpoints ReadWriteOncePod RemainingItemCount
		RemoveSelfLink ServerSideApply ServerSideFieldValidation ServiceNodePortStaticSubrange WatchBookmark`)
	add(30, GateRemoved, `
		APISelfSubjectReview CSIMigrationAzureFile ExpandedDNSConfig ExperimentalHostUserNamespaceDefaulting
		IPTablesOwnershipCleanup KubeletPodResources KubeletPodResourcesGetAllocatable LegacyServiceAccountTokenTracking
		MinimizeIPTablesRestore ProxyTerminatingEndpoints RemoveSelfLink SecurityContextDeny`)
	add(30, GateLockedOn, `
		AdmissionWebhookMatchConditions AggregatedDiscoveryEndpoint CloudDualStackNodeIPs ConsistentHTTPGetHandlers
		HPAContainerMetrics LegacyServiceAccountTokenCleanUp MinDomainsInPodTopologySpread NewVolumeManagerReconstruction
		PodHostIPs PodSchedulingReadiness StableLoadBalancerNodeSet ValidatingAdmissionPolicy
		ZeroLimitedNominalConcurrencyShares`)
	add(31, GateRemoved, `
		APIPriorityAndFairness CSIMigrationRBD CSINodeExpandSecret ConsistentHTTPGetHandlers CustomResourceValidationExpressions
		DefaultHostNetworkHostPortsInPodTemplates InTreePluginAWSUnregister InTreePluginAzureDiskUnregister
		InTreePluginAzureFileUnregister InTreePluginGCEUnregister InTreePluginOpenStackUnregister InTreePluginRBDUnregister
		InTreePluginvSphereUnregister JobReadyPods ReadWriteOncePod ServiceNodePortStaticSubrange SkipReadOnlyValidationGCE`)
	add(31, GateLockedOn, `
		AppArmor AppArmorFields DevicePluginCDIDevices DisableCloudProviders DisableKubeletCloudCredentialProviders
		ElasticIndexedJob JobPodFailurePolicy KubeProxyDrainingTerminatingNodes LogarithmicScaleDown
		PDBUnhealthyPodEvictionPolicy PersistentVolumeLastPhaseTransitionTime PodDisruptionConditions StatefulSetStartOrdinal`)
	add(32, GateLockedOff, `AllowServiceLBStatusOnNonLB`)
	add(32, GateRemoved, `
		CloudDualStackNodeIPs DRAControlPlaneController HPAContainerMetrics KMSv2 KMSv2KDF LegacyServiceAccountTokenCleanUp
		MinDomainsInPodTopologySpread NewVolumeManagerReconstruction NodeOutOfServiceVolumeDetach PodHostIPs ServerSideApply
		ServerSideFieldValidation StableLoadBalancerNodeSet ValidatingAdmissionPolicy ZeroLimitedNominalConcurrencyShares`)
	add(32, GateLockedOn, `
		ComponentSLIs CronJobsScheduledAnnotation CustomResourceFieldSelectors LoadBalancerIPMode MemoryManager PodIndexLabel
		RetryGenerateName ServiceAccountTokenJTI ServiceAccountTokenNodeBindingValidation ServiceAccountTokenPodNodeInfo
		SizeMemoryBackedVolumes StatefulSetAutoDeletePVC StrictCostEnforcementForVAP StrictCostEnforcementForWebhooks
		StructuredAuthorizationConfiguration`)
	add(33, GateLockedOff, `WatchFromStorageWithoutResourceVersion`)
	add(33, GateRemoved, `
		APIListChunking AdmissionWebhookMatchConditions AggregatedDiscoveryEndpoint AppArmor AppArmorFields CPUManager
		DisableCloudProviders DisableKubeletCloudCredentialProviders EfficientWatchResumption JobPodFailurePolicy
		KubeProxyDrainingTerminatingNodes PDBUnhealthyPodEvictionPolicy PersistentVolumeLastPhaseTransitionTime
		RemainingItemCount VolumeCapacityPriority WatchBookmark`)
	add(33, GateLockedOn, `
		AnyVolumeDataSource BtreeWatchCache CPUManagerPolicyOptions CRDValidationRatcheting CSIMigrationPortworx
		HonorPVReclaimPolicy JobBackoffLimitPerIndex JobSuccessPolicy MatchLabelKeysInPodAffinity NFTablesProxyMode
		NodeInclusionPolicyInPodTopologySpread RecursiveReadOnlyMounts ServiceAccountTokenNodeBinding ServiceTrafficDistribution
		SidecarContainers TopologyAwareHints`)
	add(34, GateRemoved, `
		DevicePluginCDIDevices ElasticIndexedJob LegacySidecarContainers PodDisruptionConditions StatefulSetStartOrdinal`)
	add(34, GateLockedOn, `
		APIServerTracing AnonymousAuthConfigurableEndpoints AuthorizeNodeWithSelectors AuthorizeWithSelectors
		ConsistentListFromCache JobPodReplacementPolicy KubeletCgroupDriverFromCRI KubeletTracing MultiCIDRServiceAllocator
		NodeSwap OrderedNamespaceDeletion PodLifecycleSleepAction PodLifecycleSleepActionAllowZero ProbeHostPodSecurityStandards
		RecoverVolumeExpansionFailure RelaxedDNSSearchValidation RelaxedEnvironmentVariableValidation
		ResilientWatchCacheInitialization SchedulerQueueingHints SeparateTaintEvictionController
		StreamingCollectionEncodingToJSON StreamingCollectionEncodingToProtobuf StructuredAuthenticationConfiguration WinDSR
		WinOverlay`)
	return gates
}
