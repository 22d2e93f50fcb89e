# The R worker; __init__.py describes the protocol.

REPLY_PREFIX <- "@reply "

read_array <- function(node) {
  shape <- unlist(node$shape)
  values <- readBin(node$file, if (node$dtype == "int32") "integer" else "double", prod(shape))
  if (length(shape) > 1) dim(values) <- shape
  values
}

read_factor <- function(node) {
  levels <- as.character(unlist(node$levels))
  factor(read_array(node$codes), seq_along(levels) - 1L, levels)
}

decode_node <- function(node) {
  items <- lapply(node$items, decode_node)
  switch(node$type,
    scalar = node$value,
    nonfinite = as.numeric(node$value),
    dict = ,
    list = items,
    array = read_array(node),
    sparse = Matrix::sparseMatrix(
      i = items$indices, p = items$indptr, x = as.double(items$data), dims = unlist(node$shape), index1 = FALSE
    ),
    categorical = read_factor(node),
    strings = as.character(read_factor(node)),
    table = list2DF(items),
    stop("unknown node type ", node$type)
  )
}

# proc.time() resolves only milliseconds.
read_clock <- function() unclass(Sys.time())

peer <- NULL

# I() keeps a vector of length 1 a JSON array.
commands <- list(
  get_versions = function(request) {
    installed <- Filter(function(name) nzchar(system.file(package = name)), unlist(request$libraries))
    versions <- sapply(installed, function(name) utils::packageDescription(name)$Version, simplify = FALSE)
    list(interpreter = paste("R", getRversion()), versions = versions)
  },
  prepare_call = function(request) {
    tryCatch(
      {
        definitions <- new.env()
        source(request$source, local = definitions)
        peer <<- do.call(request[["function"]], decode_node(request$arguments), envir = definitions)
        list()
      },
      packageNotFoundError = function(error) list(missing = error$package)
    )
  },
  run_once = function(request) {
    caught <- list()
    withCallingHandlers(
      {
        start <- read_clock()
        result <- peer$call()
        seconds <- read_clock() - start
      },
      warning = function(condition) {
        caught[[length(caught) + 1]] <<- I(class(condition))
        invokeRestart("muffleWarning")
      }
    )
    answer <- peer$read_answer(result)
    if (length(dim(answer)) > 1) answer <- aperm(as.array(answer)) # the harness compares in C order
    writeBin(as.double(answer), request$answer_file)
    list(seconds = seconds, warnings = caught)
  },
  measure_calls = function(request) {
    durations <- numeric()
    deadline <- read_clock() + request$min_seconds
    suppressWarnings(repeat {
      start <- read_clock()
      peer$call()
      end <- read_clock()
      durations[length(durations) + 1] <- end - start
      if (end >= deadline) break
    })
    list(seconds = I(durations))
  }
)

if (!requireNamespace("jsonlite", quietly = TRUE)) {
  cat(REPLY_PREFIX, '{"missing": "jsonlite"}\n', sep = "")
  quit()
}

requests <- file("stdin", "r")
while (length(line <- readLines(requests, 1))) {
  request <- jsonlite::parse_json(line)
  reply <- tryCatch(
    commands[[request$command]](request),
    error = function(error) list(error = conditionMessage(error), classes = I(class(error)))
  )
  # The first newline ends any line that a library left incomplete.
  cat("\n", REPLY_PREFIX, jsonlite::toJSON(reply, auto_unbox = TRUE, digits = NA), "\n", sep = "")
  flush(stdout())
}
