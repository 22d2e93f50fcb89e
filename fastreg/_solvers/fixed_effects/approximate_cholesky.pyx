"""The randomised approximate Cholesky factorisation of a graph Laplacian (Kyng and Sachdeva, 2016).

Eliminating a node joins all pairs of its neighbours. A random tree with the same expectation replaces that clique, so
the graph never gains edges. The seed is fixed, and nodes are eliminated in order of minimum degree.
"""

cimport cython
from libc.stdlib cimport free, qsort, realloc

cdef enum:
    MAX_BUCKET = 1024  # the order among nodes of a higher degree matters little
    MAX_EXACT_CLIQUE = 3  # up to this many neighbours, the clique has no more edges than the star
    MAX_INSERTION_SORT = 32
    INITIAL_CAPACITY = 1024
    CYCLES_PER_NEIGHBOR = 300


cdef int compare_neighbors(const void* left, const void* right) noexcept nogil:
    cdef const Neighbor* a = <const Neighbor*>left
    cdef const Neighbor* b = <const Neighbor*>right
    if a.weight != b.weight:
        return -1 if a.weight < b.weight else 1
    return a.node - b.node


cdef void sort_by_weight(Neighbor* star, Py_ssize_t size) noexcept nogil:
    cdef Neighbor neighbor
    cdef Py_ssize_t i, j
    if size > MAX_INSERTION_SORT:
        qsort(star, size, sizeof(Neighbor), compare_neighbors)
        return
    for i in range(1, size):
        neighbor, j = star[i], i
        while j and star[j - 1].weight > neighbor.weight:
            star[j] = star[j - 1]
            j -= 1
        star[j] = neighbor


cdef inline double draw_uniform(uint64_t* state) noexcept nogil:
    """Knuth's MMIX linear congruential generator, whose high 53 bits give a number in [0, 1)."""
    state[0] = state[0] * 6364136223846793005ULL + 1442695040888963407ULL
    return (state[0] >> 11) / 9007199254740992.0


cdef inline bint resize_buffer(void** buffer, size_t n_bytes) noexcept nogil:
    cdef void* resized = realloc(buffer[0], n_bytes)
    if resized:
        buffer[0] = resized
    return resized != NULL


@cython.final
cdef class ApproximateCholesky:
    """Build the graph from stars, with `add_to_star` and `eliminate_star`, and then call `factorize` once."""

    def __cinit__(self, Py_ssize_t n_nodes):
        cdef Py_ssize_t i
        self.arena = Arena()
        self.n_nodes = n_nodes
        self.nodes = <Node*>self.arena.allocate(n_nodes * sizeof(Node))
        self.star = <Neighbor*>self.arena.allocate(n_nodes * sizeof(Neighbor))
        self.bucket_heads = <int*>self.arena.allocate((MAX_BUCKET + 1) * sizeof(int))
        self.factor.nodes = <int*>self.arena.allocate(n_nodes * sizeof(int))
        self.factor.column_start = <Py_ssize_t*>self.arena.allocate((n_nodes + 1) * sizeof(Py_ssize_t))
        self.factor.inverse_pivots = self.arena.allocate_doubles(n_nodes)
        self.factor.column_start[0] = 0
        for i in range(n_nodes):
            self.nodes[i] = Node(-1, 0, -1, -1, -1, -1)
        for i in range(MAX_BUCKET + 1):
            self.bucket_heads[i] = -1

    def __dealloc__(self):
        free(self.edges)
        free(self.factor.neighbors)
        free(self.factor.fractions)

    cdef void add_to_star(self, int node, double weight) noexcept nogil:
        """Connect `node` to the centre of the star, or strengthen its connection."""
        if not weight > 0:
            return
        if self.nodes[node].star_index >= 0:
            self.star[self.nodes[node].star_index].weight += weight
            return
        self.nodes[node].star_index = <int>self.star_size
        self.star[self.star_size] = Neighbor(weight, 0, node)
        self.star_size += 1

    cdef double eliminate_star(self) noexcept nogil:
        """Add the edges that replace the star, start a new star, and return the total weight of the old one."""
        cdef Neighbor* star = self.star
        cdef Py_ssize_t size = self.star_size, i, j, low, high
        cdef double total = 0, threshold
        self.star_size = 0
        sort_by_weight(star, size)
        for i in range(size - 1, -1, -1):
            self.nodes[star[i].node].star_index = -1
            star[i].remaining_weight = total
            total += star[i].weight
        for i in range(size - 1):
            if size <= MAX_EXACT_CLIQUE:
                for j in range(i + 1, size):
                    self.add_edge(star[i].node, star[j].node, star[i].weight * (star[j].weight / total))
                continue
            # Draw a later neighbour with a probability proportional to its weight.
            threshold = draw_uniform(&self.random_state) * star[i].remaining_weight
            low, high = i + 1, size - 1
            while low < high:
                j = (low + high) // 2
                low, high = (low, j) if star[j].remaining_weight <= threshold else (j + 1, high)
            self.add_edge(star[i].node, star[low].node, star[i].weight * (star[i].remaining_weight / total))
        return total

    cdef void add_edge(self, int first, int second, double weight) noexcept nogil:
        cdef Py_ssize_t edge = self.n_half_edges
        if edge == self.edge_capacity and not self.is_out_of_memory:
            self.edge_capacity = max(2 * edge, <Py_ssize_t>INITIAL_CAPACITY)
            self.is_out_of_memory = not resize_buffer(<void**>&self.edges, self.edge_capacity * sizeof(HalfEdge))
        if self.is_out_of_memory or not weight > 0:
            return
        self.edges[edge] = HalfEdge(weight, self.nodes[first].first_edge, second)
        self.edges[edge + 1] = HalfEdge(weight, self.nodes[second].first_edge, first)
        self.nodes[first].first_edge, self.nodes[second].first_edge = edge, edge + 1
        self.nodes[first].degree += 1
        self.nodes[second].degree += 1
        self.n_half_edges += 2

    cdef void update_queue(self, int index, int bucket) noexcept nogil:
        """Move a node to `bucket`, or remove it from the queue if that is -1."""
        cdef Node* node = &self.nodes[index]
        if node.bucket == bucket:
            return
        if node.bucket >= 0:
            if node.previous >= 0:
                self.nodes[node.previous].next = node.next
            else:
                self.bucket_heads[node.bucket] = node.next
            if node.next >= 0:
                self.nodes[node.next].previous = node.previous
        node.bucket = bucket
        if bucket < 0:
            return
        node.previous, node.next = -1, self.bucket_heads[bucket]
        if node.next >= 0:
            self.nodes[node.next].previous = index
        self.bucket_heads[bucket] = index
        self.min_bucket = min(self.min_bucket, bucket)

    cdef void eliminate_node(self, int node, Py_ssize_t step) noexcept nogil:
        cdef LaplacianFactor* factor = &self.factor
        cdef Py_ssize_t edge = self.nodes[node].first_edge, start = factor.column_start[step], size, i
        cdef double total
        self.update_queue(node, -1)
        while edge >= 0:
            if self.edges[edge].weight:
                self.add_to_star(self.edges[edge].target, self.edges[edge].weight)
                self.nodes[self.edges[edge].target].degree -= 1
                self.edges[edge ^ 1].weight = 0
            edge = self.edges[edge].next
        size = self.star_size
        total = self.eliminate_star()
        if start + size > self.entry_capacity:
            self.entry_capacity = 2 * (start + size) + INITIAL_CAPACITY
            self.is_out_of_memory |= not (
                resize_buffer(<void**>&factor.neighbors, self.entry_capacity * sizeof(int))
                and resize_buffer(<void**>&factor.fractions, self.entry_capacity * sizeof(double))
            )
        factor.nodes[step] = node
        factor.inverse_pivots[step] = 1 / total if size else 0
        factor.column_start[step + 1] = start + size
        for i in range(0 if self.is_out_of_memory else size):
            node = self.star[i].node
            factor.neighbors[start + i], factor.fractions[start + i] = node, self.star[i].weight / total
            self.update_queue(node, <int>min(self.nodes[node].degree, <Py_ssize_t>MAX_BUCKET))

    cdef int factorize(self, ExecutionContext context) except -1:
        cdef Py_ssize_t step, size
        with nogil:
            for step in range(self.n_nodes):
                self.update_queue(<int>step, <int>min(self.nodes[step].degree, <Py_ssize_t>MAX_BUCKET))
            for step in range(self.n_nodes):
                while self.bucket_heads[self.min_bucket] < 0:
                    self.min_bucket += 1
                self.eliminate_node(self.bucket_heads[self.min_bucket], step)
                size = self.factor.column_start[step + 1] - self.factor.column_start[step]
                if self.is_out_of_memory or not context.poll_cancellation(0, CYCLES_PER_NEIGHBOR * (1 + size)):
                    break
        context.check_status()
        if self.is_out_of_memory:
            raise MemoryError(f"could not allocate the graph of {self.n_nodes} levels of an absorbed factor")
        free(self.edges)
        self.edges = NULL
        self.factor.n_steps = self.n_nodes
        return 0
