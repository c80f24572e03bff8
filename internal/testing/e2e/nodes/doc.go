// Package nodes tests nodehealth, eviction and their examples on real clusters.
package nodes
